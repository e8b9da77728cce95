# Ranks each GPU at its best settings. The answers of each winner are compared with the untuned server's.
# Speculation's gain depends on the text, so use your own prompts:
#   kubectl create configmap prompts --from-file=prompts.jsonl
workload:
  dataset: {configMap: {name: prompts, key: prompts.jsonl}}
pools:
  h100:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tune:
      args:
        --quantization: [false, fp8]
        --kv-cache-dtype: [false, fp8]
        --speculative-config: [false, {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 4}]
  l4:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
    gpus: 2
    tune: {} # Tensor parallelism against replicas, and the batch limits
