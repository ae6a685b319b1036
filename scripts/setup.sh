# Set-up shared by the scripts in this folder, which source it from the repository's root. Each step is quick when
# its work is already done.

# Users' packages go in .venv, and their oldest supported versions in build/oldest. The build's go in an environment of
# their own, so that the build cannot come to depend on a header that only torch brings along.
venv=$PWD/.venv
oldest=$PWD/build/oldest
tools=$PWD/build/tools
cmake_build=$PWD/build/cmake

# Behind a proxy, uv needs the system's certificates, and patience with wheels of this size.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true} UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180}

say() { printf '==> %s\n' "$*" >&2; }

uv() { "$tools/bin/uv" --quiet "$@"; }

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

apt_install() {
  say "Installing $*"
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >&2
}

install_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu: g++, git and Python 3.10+ must already be installed"
    return
  fi
  local package missing=()
  for package in ca-certificates g++ lib{boost,boost-context,cli11,fmt,gtest,ncurses,zstd}-dev python3-venv {rapidjson,zlib1g}-dev; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

install_build_tools() {
  [[ $tools/ready -nt pyproject.toml ]] && return
  say "Installing the CUDA compiler and the build tools in build/tools"
  if [[ ! -x $tools/bin/uv ]]; then
    python3 -m venv "$tools"
    "$tools/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
  fi
  uv pip install --python "$tools" scikit-build-core==1.2.1 cmake==4.5.1 ninja==1.13.2
  "$tools/bin/python" -m scikit_build_core.build requires --type static |
    "$tools/bin/python" -c 'import json, sys; print(*json.load(sys.stdin), sep="\n")' |
    uv pip install --python "$tools" --requirements -
  touch "$tools/ready"
}

# The exporter's tests run the real Prometheus. Installing its package would start a service, so it is only unpacked.
unpack_prometheus() {
  local folder=$PWD/build/prometheus
  [[ -e $folder/ready ]] && return
  command -v prometheus >/dev/null && command -v promtool >/dev/null && return
  if ! command -v dpkg-deb >/dev/null; then
    say "The tests that need prometheus and promtool will skip until both are on the PATH"
    return
  fi
  say "Unpacking Prometheus in build/prometheus"
  rm -rf "$folder"
  mkdir -p "$folder"
  (
    cd "$folder"
    download() {
      # Newer releases of Debian and Ubuntu give promtool a package of its own.
      local packages=(prometheus)
      [[ $(apt-cache show promtool 2>/dev/null) ]] && packages+=(promtool)
      apt-get download -qq "${packages[@]}"
    }
    # The lists of packages may be missing or old.
    download 2>/dev/null || { as_root apt-get update -qq && download; } >&2
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    rm ./*.deb
    touch ready
  )
}

# The report page's tests run in Chromium. Ubuntu's package only fetches a snap, which cannot run in a container.
install_browser() {
  local name
  for name in chromium chromium-browser google-chrome; do "$name" --version &>/dev/null && return; done
  if grep -qsx ID=debian /etc/os-release; then
    apt_install chromium
  else
    say "The tests of the report page will skip until chromium or google-chrome is on the PATH"
  fi
}

# Completion is tested in the real shells.
install_shells() {
  command -v zsh >/dev/null && command -v fish >/dev/null && return
  if command -v dpkg-query >/dev/null; then
    apt_install fish zsh
  else
    say "The tests of completion in zsh and fish will skip until both are on the PATH"
  fi
}

# Installs the dependency group $1 of pyproject.toml in the environment $2.
install_group() {
  if [[ $1 == test ]]; then
    unpack_prometheus
    install_browser
    install_shells
  fi
  say "Installing the $1 dependencies in ${2#"$PWD"/} (PyTorch is a download of several GB the first time)"
  [[ -x $2/bin/python ]] || uv venv --python "$tools/bin/python" "$2"
  uv pip install --python "$2" --group "$1"
}

# Every script uses one build folder, so nothing is compiled twice.
build_wheel() {
  say "Building mfuse"
  rm -rf build/wheel
  # The tests are configured, for scripts/test, but only what the wheel holds is built here.
  PATH=$tools/bin:$PATH "$tools/bin/uv" build --wheel --no-build-isolation --python "$tools" --out-dir build/wheel \
    -C build-dir="$cmake_build" -C cmake.define.MFUSE_BUILD_TESTS=ON -C build.targets=mfuse -C build.targets=mfuse_cli
}

# Builds mfuse, and installs it with the dependency group $1 in the environment $2.
set_up() {
  install_system_packages
  install_build_tools
  # The download overlaps the build. Unlike a job in the background, both sides of a pipe stop at Ctrl-C.
  install_group "$@" >&2 | build_wheel
  uv pip install --python "$2" --no-deps --reinstall --link-mode copy build/wheel/*.whl
}
