# Each stage reports server.speculationAcceptanceRate. It depends on the text, so use your own prompts:
#   kubectl create configmap prompts --from-file=prompts.jsonl
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
workload:
  dataset: {configMap: {name: prompts, key: prompts.jsonl}}
pools:
  plain: {}
  ngram:
    args: ['--speculative-config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}']
