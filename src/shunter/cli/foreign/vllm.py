"""The flags of `vllm serve` that model cards and deployments use."""

from shunter.cli.foreign import rules
from shunter.cli.foreign.rules import AS_IT_IS, Means, NoEffect, Refused, Rule

RULES = (
    Rule(
        "--enable-auto-tool-choice --tool-call-parser= --tool-parser-plugin= --enable-reasoning"
        " --reasoning-parser= --reasoning-parser-plugin=",
        rules.ALWAYS_PARSED,
    ),
    Rule("--chat-template-content-format=", NoEffect("the template shows which form it reads")),
    Rule(
        "--guided-decoding-backend= --structured-outputs-config=",
        NoEffect("structured output has one implementation"),
    ),
    Rule("--trust-remote-code", NoEffect("a model's own code is never run, nor needed")),
    Rule(
        "--no-trust-remote-code --enable-chunked-prefill --enable-prompt-tokens-details", AS_IT_IS
    ),
    Rule("--no-enable-prefix-caching", Means("--no-prefix-caching")),
    Rule("--language-model-only", Means("--no-mmproj")),
    Rule("-q=", Means("--quantization={}")),
    Rule(
        "--runner= --convert=",
        Refused("--task says what a model is to do, if not what its files say"),
        {
            "auto none pooling": NoEffect("a model's files say what it does, or else --task"),
            "generate embed": Means("--task={}"),
        },
    ),
    Rule(
        "--generation-config=",
        Refused("sampling defaults are the model's, or those of --temp, --top-p and the like"),
        {"auto": AS_IT_IS},
    ),
    Rule("--override-generation-config=", Refused("give --temp, --top-p, --top-k and the like")),
    Rule("--hf-overrides= --hf-config-path= --tokenizer= --skip-tokenizer-init", rules.OWN_FILES),
    Rule("--rope-theta=", rules.OWN_ROPE),
    Rule("--pooler-config= --override-pooler-config=", Refused("give --pooling")),
    Rule("--mm-processor-kwargs=", rules.OWN_IMAGES),
    Rule("--media-io-kwargs=", rules.NO_VIDEO),
    Rule("--limit-mm-per-prompt=", NoEffect("the limits on images are fixed; see --no-mmproj")),
    Rule(
        "--tokenizer-mode= --config-format= --load-format=",
        NoEffect("a model's files are recognised by themselves"),
        {"dummy": Refused("`shunter bench --random` runs random weights")},
    ),
    Rule(
        "--revision= --tokenizer-revision= --code-revision=",
        Refused("name the model as OWNER/NAME@REVISION"),
        {"main": AS_IT_IS},
    ),
    Rule("--download-dir=", Refused("set HF_HUB_CACHE")),
    Rule(
        "--tensor-parallel-size= -tp= --pipeline-parallel-size= -pp= --data-parallel-size= -dp="
        " --decode-context-parallel-size= -dcp= --nnodes= --kv-transfer-config=",
        rules.ONE_PROCESS,
        {"1": NoEffect(rules.ONE_PROCESS.reason)},
    ),
    Rule(
        "--enable-expert-parallel --distributed-executor-backend= --disable-custom-all-reduce"
        " --mm-encoder-tp-mode= --api-server-count=",
        NoEffect(rules.ONE_PROCESS.reason),
    ),
    Rule("--cpu-offload-gb=", rules.ONE_DEVICE),
    Rule(
        "--gpu-memory-utilization= --kv-cache-memory-bytes= --swap-space= --block-size="
        " --num-gpu-blocks-override=",
        NoEffect("the KV pool follows the free memory, or --max-kv-blocks"),
    ),
    Rule(
        "--enforce-eager --no-enforce-eager --compilation-config= -cc= -O0 -O1 -O2 -O3"
        " --attention-backend= --max-seq-len-to-capture= --cuda-graph-sizes= --async-scheduling"
        " --max-cudagraph-capture-size= --no-async-scheduling --num-scheduler-steps="
        " --mamba-ssm-cache-dtype= --mamba-cache-mode=",
        rules.OWN_KERNELS,
    ),
    Rule(
        "--no-enable-chunked-prefill --long-prefill-token-threshold=",
        NoEffect("--chunk-size divides a prompt, and never changes an answer"),
    ),
    Rule("--reasoning-config=", Refused("a thought is closed by its end tag alone")),
    Rule("--enable-force-include-usage", Refused("a request sets `stream_options.include_usage`")),
    Rule(
        "--mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache",
        NoEffect("images are cached with their prompts"),
    ),
    Rule(
        "--speculative-config= --num-speculative-tokens=",
        NoEffect("speculation is on already; see --speculative, --draft-model and --draft"),
    ),
    Rule("--enable-lora", NoEffect("--lora-modules is enough")),
    Rule("--max-loras=", NoEffect("any number of adapters share a batch")),
    Rule("--max-cpu-loras=", NoEffect("every adapter stays in memory")),
    Rule("--max-lora-rank=", NoEffect("an adapter can have any rank")),
    Rule("--max-logprobs=", NoEffect("a request can ask for up to 20")),
    Rule(
        "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats"
        " --uvicorn-log-level= --disable-uvicorn-access-log --max-log-len=",
        rules.ONE_LOG,
    ),
    Rule("--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --ssl-cert-reqs=", rules.NO_TLS),
    Rule("--root-path=", rules.NO_PREFIX),
    Rule("--uds=", Refused("Shunter listens only on TCP, at --host and --port")),
    Rule("--middleware= --logits-processors= --tool-server=", Refused("Shunter has no plug-ins")),
)
