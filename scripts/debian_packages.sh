# shellcheck shell=bash
# For other scripts to source. `needs` notes the packages whose check fails, and `install_missing` installs or names them.

missing=()
needs() { # PACKAGES CHECK...
  "${@:2}" > /dev/null 2>&1 || missing+=("$1")
}

install_missing() {
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" != 0 ] || ! command -v apt-get > /dev/null; then
    echo "Install these Debian packages, or their like: ${missing[*]}" >&2
    exit 1
  fi
  apt-get update -qq
  # shellcheck disable=SC2068  # an entry may be several packages
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=300 --no-install-recommends \
    ${missing[@]} > /dev/null
}
