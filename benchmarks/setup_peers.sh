#!/bin/sh
# Install llama.cpp and OpenVINO GenAI, and convert a model for them at three weight widths.
#
#     benchmarks/setup_peers.sh [FOLDER [MODEL]]
#
# llama.cpp is compiled for this CPU. A second run makes only what is missing.
# PYTHON names an interpreter that has tokenmill; the default is the checkout's .venv.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$root/build/peers}
model=${2:-HuggingFaceTB/SmolLM2-360M-Instruct}
python=${PYTHON:-$root/.venv/bin/python}
export OPENVINO_TELEMETRY_OPTOUT=1 HF_HUB_DISABLE_TELEMETRY=1

mkdir -p "$folder"
if [ -e "$folder/model.txt" ] && [ "$(cat "$folder/model.txt")" != "$model" ]; then
    echo "error: $folder holds $(cat "$folder/model.txt"); choose another folder" >&2
    exit 1
fi

# Each file gets its name only when it is whole.
for kind in f16 q8_0 q4_0; do
    [ -e "$folder/$kind.gguf" ] && continue
    PYTHONPATH=$root "$python" -m benchmarks.to_gguf "$model" "$folder/partial.gguf" "$kind"
    mv "$folder/partial.gguf" "$folder/$kind.gguf"
    printf '%s\n' "$model" >"$folder/model.txt"
done

if [ ! -e "$folder/env/installed" ]; then
    "$python" -m venv "$folder/env"
    "$folder/env/bin/pip" install -r "$root/benchmarks/peers.txt"
    # The exporter does not need it, and it does not import beside every build of torch.
    "$folder/env/bin/pip" uninstall -y torchvision
    touch "$folder/env/installed"
fi

export_openvino() {
    format=$1
    shift
    [ -e "$folder/ov-$format" ] && return
    "$folder/env/bin/optimum-cli" export openvino --model "$model" \
        --task text-generation-with-past --weight-format "$format" "$@" "$folder/partial-$format"
    mv "$folder/partial-$format" "$folder/ov-$format"
}
export_openvino fp16
export_openvino int8
# The same grid as Q4_0: symmetric groups of 32, in every layer.
export_openvino int4 --sym --group-size 32 --ratio 1.0

echo "The peers are ready in $folder"
