# shellcheck shell=bash
# The Debian and Ubuntu packages that the project needs, and how scripts get them and build.
# examples/quickstart, tests/run and .ci/run source this file from the project's root.

# Each entry is "PACKAGE KIND NAME", where the last two say how to tell that a machine has it,
# however it was installed: by a command, a pkg-config module, a C header or a Python module.
# The kind "package" asks dpkg.
# shellcheck disable=SC2034 # the scripts that source this file use the lists
build_packages=(
    "gcc command ${CC:-cc}"
    "libc6-dev header stdio.h"
    "cmake command cmake"
    "make command make"
    "pkg-config command pkg-config"
    "libjansson-dev module jansson"
    "libpcre2-dev module libpcre2-8"
    "libsqlite3-dev module sqlite3"
    "libyaml-dev module yaml-0.1"
    "libopenblas-openmp-dev blas cblas.h"
)
# shellcheck disable=SC2034
test_packages=(
    "libcmocka-dev module cmocka"
    "python3-numpy python numpy"
    "libopenmpi-dev command mpicc"
    "openmpi-bin command mpirun"
)

has_command() { command -v "${1%% *}" >/dev/null; }
has_module() { pkg-config --exists "$1" 2>/dev/null; }
has_header() { ${CC:-cc} -E -include "$1" -x c /dev/null >/dev/null 2>&1; }
has_python() { /usr/bin/python3 -c "import $1" 2>/dev/null; }
has_package() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# Any CBLAS works, but OpenBLAS's OpenMP build is twice as fast here, so get it where that is easy.
has_blas() {
    has_package libopenblas-openmp-dev && return
    ! can_install && { has_header "$1" || has_header "openblas/$1"; }
}

# A password can be asked for only on a terminal.
can_install() {
    has_command apt-get || return
    [[ $(id -u) == 0 ]] || sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v 2>/dev/null; }
}

apt_get() {
    local as_root=()
    [[ $(id -u) == 0 ]] || as_root=(sudo)
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

# Prints the package of each entry that this machine lacks.
missing_packages() {
    local entry package kind name
    for entry; do
        read -r package kind name <<<"$entry"
        "has_$kind" "${name:-$package}" || echo "$package"
    done
}

# Ends the script with the reason in $1, and the packages after it.
give_up() {
    local reason=$1
    shift
    cat >&2 <<END
These packages are missing, and $reason:
    $*
Install them, or your system's equivalents, and run this again. On Debian or Ubuntu, as root:
    apt-get update && apt-get install $*
END
    exit 1
}

# Installs those of the entries that are missing.
install_packages() {
    local missing
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    has_command apt-get || give_up "there is no apt-get to install them" "${missing[@]}"
    can_install || give_up "installing them needs root or sudo" "${missing[@]}"

    echo "Installing ${missing[*]}"
    apt_get update || echo "apt-get update failed; trying the package lists at hand" >&2
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        give_up "apt-get could not install them" "${missing[@]}"
}

# configure FOLDER [CMAKE_OPTION]... A new folder gets Ninja, if the machine has it.
configure() {
    local folder=$1 generator=()
    shift
    if [[ ! -e $folder/CMakeCache.txt ]] && has_command ninja; then
        generator=(-G Ninja)
    fi
    cmake -S . -B "$folder" --log-level=WARNING "${generator[@]}" "$@"
}

# build FOLDER [TARGET]...
build() {
    local folder=$1
    shift
    cmake --build "$folder" --parallel "$(nproc)" --target "${@:-all}"
}

# run_tests FOLDER [CTEST_OPTION]... Tests run side by side, so idle OpenMP threads must not spin.
run_tests() {
    local folder=$1
    shift
    OMP_WAIT_POLICY=passive ctest --test-dir "$folder" --parallel "$(nproc)" \
        --output-on-failure --no-tests=error "$@"
}
