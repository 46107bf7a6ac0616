# What the installers share. A step is skipped if its stamp matches its own text, and otherwise starts from an
# empty folder, so an interrupted run and an edited recipe are both mended by running the installer again.

# testbed/servers looks in the same place.
root=${REAL_SERVERS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/headway/servers}
python=${PYTHON:-python3}
mkdir -p "$root"
root=$(cd "$root" && pwd)

conda_install() {
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not on PATH; it is needed to install $1 from conda-forge." >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$PWD/env" --override-channels --channel conda-forge "$@"
}

# Takes the `hf` command, a model's name and a folder. For several files at once, `hf` would first list the
# repository, which not every mirror can do.
download_model() {
    local file
    for file in config.json model.safetensors tokenizer.json tokenizer_config.json; do
        "$1" download --quiet --local-dir "$3" "$2" "$file" >/dev/null
    done
}

step() {
    local folder=$root/$1 recipe
    recipe=$(declare -f "$2")
    if [[ -f $folder/.installed && $(<"$folder/.installed") == "$recipe" ]]; then
        return
    fi
    echo "Installing $1 in $folder"
    rm -rf "$folder"
    mkdir "$folder"
    (cd "$folder"; "$2")
    echo "$recipe" >"$folder/.installed"
}
