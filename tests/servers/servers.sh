#!/bin/bash
# Installs and runs vLLM (scripted forward pass), SGLang and llama.cpp (real weights) on a CPU. See README.md.
set -euo pipefail

die() { echo "servers.sh: $*" >&2; exit 2; }
usage() {
  die "usage: servers.sh vllm|sglang|llama|embed|rerank|vision PORT [flags] | install [vllm|sglang|llama]" \
    "| path vllm|vllm-rs|sglang|model|uv"
}

case "${1:-} ${2:-}" in
  "install " | "install vllm" | "install llama" | "path vllm" | "path vllm-rs" | "path model" | "path uv") ;;
  "install sglang" | "path sglang") ;;
  *) [[ "${1:-} ${2:-}" =~ ^(vllm|sglang|llama|embed|rerank|vision)\ [0-9]+$ ]] || usage ;;
esac
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
dir=$(realpath -m "${SERVERS_DIR:-$here/../../.cache/servers}")
[[ $dir/ != "$here"/* ]] || die "SERVERS_DIR must be outside $here"
mkdir -p "$dir"

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export HF_HOME=$dir/cache/hf VLLM_CACHE_ROOT=$dir/cache/vllm VLLM_CONFIG_ROOT=$dir/cache/vllm LLAMA_CACHE=$dir/cache/llama

uv() { UV_CACHE_DIR=$dir/cache/uv "$dir/tools/bin/uv" --no-config "$@"; }

install_tools() {
  python3 -m venv "$dir/tools"
  "$dir/tools/bin/python" -m pip install -q --no-cache-dir uv
  uv pip install -q -p "$dir/tools" huggingface_hub gguf ml_dtypes safetensors
}

install_model() {
  "$dir/tools/bin/python" -c 'import sys, huggingface_hub as hub
hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=sys.argv[1],
                      allow_patterns=["*.json", "*.safetensors", "*.txt"])' "$dir/model"
}

install_vllm() {
  local links=() link
  # A 2.13.0+cpu wheel found there sorts above the index's 2.13.0, which is a CUDA build.
  for link in ${PIP_FIND_LINKS:-}; do links+=(--find-links "$link"); done
  uv venv -q -p "$dir/tools/bin/python" "$dir/vllm"
  uv pip install -q -p "$dir/vllm" ${links[@]+"${links[@]}"} -r "$here/vllm-requirements.txt"
  uv pip install -q -p "$dir/vllm" --no-deps vllm==0.36.0
  uv pip uninstall -q -p "$dir/vllm" triton
  # Build the plugin from a copy, because the build writes beside its sources.
  mkdir "$dir/vllm/plugin"
  cp -R "$here/pyproject.toml" "$here/scripted_gpu" "$dir/vllm/plugin"
  chmod -R u+w "$dir/vllm/plugin"
  uv pip install -q -p "$dir/vllm" "$dir/vllm/plugin"
}

install_sglang() {
  local links=() link
  for link in ${PIP_FIND_LINKS:-}; do links+=(--find-links "$link"); done
  uv venv -q -p "$dir/tools/bin/python" "$dir/sglang"
  uv pip install -q -p "$dir/sglang" ${links[@]+"${links[@]}"} -r "$here/sglang-requirements.txt"
  uv pip install -q -p "$dir/sglang" --no-deps sglang==1.0.1 xgrammar==0.2.9
}

install_llama() {
  local mamba=${MAMBA_EXE:-micromamba}
  command -v "$mamba" >/dev/null || die "installing llama.cpp needs micromamba: put it on PATH or set MAMBA_EXE"
  MAMBA_ROOT_PREFIX=$dir/cache/mamba "$mamba" create -q -y -p "$dir/llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
  "$dir/tools/bin/python" "$here/to_gguf.py" "$dir/model" "$dir/llama/smol.gguf"
}

install_bert() {
  local pair name
  for pair in embed=sentence-transformers/all-MiniLM-L6-v2 rerank=cross-encoder/ms-marco-MiniLM-L6-v2; do
    name=$dir/bert/${pair%=*}
    "$dir/tools/bin/python" -c 'import sys, huggingface_hub as hub
hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2],
                      allow_patterns=["config.json", "model.safetensors", "vocab.txt"])' "${pair#*=}" "$name"
    "$dir/tools/bin/python" "$here/bert_to_gguf.py" "$name" "$name.gguf"
  done
}

install_projector() {
  mkdir "$dir/projector"
  "$dir/tools/bin/python" "$here/random_projector.py" "$dir/projector/random.gguf"
}

# need PART [FILE...]: install $dir/PART unless its stamp matches its recipe and those files.
need() {
  local part=$1 stamp=$dir/$1.stamp want; shift
  want=$({ echo "$dir"; declare -f "install_$part"; cat /dev/null "$@"; } | cksum)
  [[ -f $stamp && $(<"$stamp") == "$want" ]] && return
  (
    python3 -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'  # one installer at a time
    [[ -f $stamp && $(<"$stamp") == "$want" ]] && exit
    [[ -e $stamp || ! -e $dir/$part ]] || die "$dir/$part exists and was not made by this script"
    echo "servers.sh: installing $part into $dir"
    : >"$stamp"
    rm -rf "${dir:?}/$part"
    "install_$part"
    echo "$want" >"$stamp"
  ) 9>"$dir/lock" >&2
}
need_model() { need tools; need model; }
need_vllm() { need_model; need vllm "$here/vllm-requirements.txt" "$here/pyproject.toml" "$here"/scripted_gpu/*.py; }
need_sglang() { need_model; need sglang "$here/sglang-requirements.txt"; }
need_llama() { need_model; need llama "$here/to_gguf.py"; }

case $1 in
  install)
    for kind in ${2:-vllm llama}; do "need_$kind"; done
    ;;
  path)
    case $2 in
      model) need_model; echo "$dir/model" ;;
      uv) need tools; echo "$dir/tools/bin/uv" ;;
      vllm) need_vllm; echo "$dir/vllm/bin/vllm" ;;
      sglang) need_sglang; echo "$dir/sglang/bin/python" ;;
      vllm-rs) need_vllm; realpath -e "$dir"/vllm/lib/python*/site-packages/vllm/vllm-rs ;;
    esac
    ;;
  vllm)
    need_vllm
    export HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    exec "$dir/vllm/bin/vllm" serve "$dir/model" --served-model-name smol \
      --host 127.0.0.1 --port "$2" --max-model-len 2048 --enforce-eager "${@:3}"
    ;;
  sglang)
    need_sglang
    export HOME=$dir/cache/sglang HF_HUB_OFFLINE=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo TORCHDYNAMO_DISABLE=1
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    exec "$dir/sglang/bin/python" "$here/sglang_on_cpu.py" serve "$dir/model" --served-model-name smol \
      --host 127.0.0.1 --port "$2" --enable-metrics --context-length 2048 --max-total-tokens 8192 --device cpu \
      --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none \
      --disable-overlap-schedule "${@:3}"
    ;;
  llama)
    need_llama
    exec "$dir/llama/bin/llama-server" -m "$dir/llama/smol.gguf" --alias smol \
      --host 127.0.0.1 --port "$2" -c 16384 -np 8 -t 1 --metrics "${@:3}"
    ;;
  vision)
    need tools
    need projector "$here/random_projector.py"
    exec "$here/servers.sh" llama "$2" --mmproj "$dir/projector/random.gguf" "${@:3}"
    ;;
  embed | rerank)
    need_llama
    need bert "$here/bert_to_gguf.py"
    [[ $1 == embed ]] && task=--embeddings || task=--reranking
    exec "$dir/llama/bin/llama-server" -m "$dir/bert/$1.gguf" --alias minilm "$task" \
      --host 127.0.0.1 --port "$2" -c 2048 -np 4 -t 1 --metrics "${@:3}"
    ;;
esac
