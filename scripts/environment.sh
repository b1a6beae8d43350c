# Shared by the scripts that set up a checkout. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# make_venv PYTHON FOLDER. If that Python has a suitable PyTorch, the new environment sees its
# packages: pip's default PyTorch would not do for an AMD GPU. Nothing is installed into it.
make_venv() {
  "$1" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("torch_ck needs Python 3.10+")'
  "$1" -m venv --clear "$2"
  local packages
  packages=$("$2/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$1" - > "$packages/borrowed.pth" <<'PYTHON'
import site, sys
from importlib import metadata

try:
    torch = metadata.distribution("torch")
except metadata.PackageNotFoundError:
    sys.exit()
if tuple(map(int, torch.version.split(".")[:2])) >= (2, 10):
    print(f"Using PyTorch {torch.version} of {sys.executable}", file=sys.stderr)
    for folder in dict.fromkeys([str(torch.locate_file("")), *site.getsitepackages()]):
        print(f"import site; site.addsitedir({folder!r})")
PYTHON
}

# set_up EXTRA. Leaves .venv on the PATH, with the checkout built and that extra installed.
set_up() {
  local venv=$root/.venv
  if [[ ! -f $venv/made-from || ${PYTHON:-$(<"$venv/made-from")} != "$(<"$venv/made-from")" ]]; then
    if [[ -e $venv && ! -f $venv/made-from && ! -f $venv/unfinished ]]; then
      echo "$venv was not made by this script; move it away, or use it with pip yourself" >&2
      return 1
    fi
    make_venv "${PYTHON:-python3}" "$venv"
    touch "$venv/unfinished"
    # The build looks for these tools on the PATH, where borrowed ones would not be.
    "$venv/bin/pip" install --quiet --ignore-installed 'setuptools>=77' 'cmake>=3.26' ninja
    # With a bound, pip would also replace a borrowed 2.10.0a0.
    if [[ -z $(cat "$venv"/lib/python*/site-packages/borrowed.pth) ]]; then
      "$venv/bin/pip" install 'torch>=2.10'
    fi
    echo "${PYTHON:-python3}" > "$venv/made-from"
    rm "$venv/unfinished"
  fi
  export PATH=$venv/bin:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
  # On its own first, because pip would hide the progress of a build that may take minutes.
  (cd "$root" && python setup.py --quiet build_ext --inplace)
  if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1"; then
    echo "Installing torch_ck[$1] into $venv"
    pip install --quiet --no-build-isolation --editable "$root[$1]"
    cp "$root/pyproject.toml" "$venv/installed-$1"
  fi
}
