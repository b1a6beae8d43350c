# What the CI scripts share. Source it.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
cd "$root"

# Toolchains and Python environments, kept from run to run.
cache=${TORCH_CK_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/torch_ck_ci}
newest=$cache/torch-newest
oldest=$cache/torch-2.10
# Logs go here, and builds beside it in $work-NAME: at the depth of setup.py's, so that ccache hits.
work=$root/build/ci

export PATH=$newest/bin:$PATH:/usr/local/cuda/bin
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}
export CMAKE_{CXX,CUDA,HIP}_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
# Steps share the cores, so idle threads must not spin.
export OMP_WAIT_POLICY=passive
# Without cached bytecode every process compiles PyTorch and Transformers anew.
unset PYTHONDONTWRITEBYTECODE

torch_root() {
  python -c 'from importlib.util import find_spec; print(*find_spec("torch").submodule_search_locations)'
}

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }

# in_debian ROOT COMMAND... runs a command in a Debian root of the cache. It sees the checkout, the
# cache, the home folder, and this machine's network settings.
in_debian() {
  unshare --mount bash -ec '
    for path in /proc /dev /tmp /etc/ssl "$HOME" "$1" "$2"; do
      mkdir -p "$0$path" && mount --rbind "$path" "$0$path"
    done
    cp --remove-destination --dereference /etc/hosts /etc/resolv.conf "$0/etc"
    exec chroot "$0" env --chdir="$PWD" "${@:3}"' "$cache/$1" "$cache" "$root" "${@:2}"
}
