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
export ROCM_PATH=$cache/hip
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
