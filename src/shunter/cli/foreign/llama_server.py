"""The flags of llama-server, with older ones and ik_llama.cpp's, which guides still show."""

from shunter.cli.foreign import rules
from shunter.cli.foreign.rules import AS_IT_IS, Means, NoEffect, Refused, Rule

_NO_SAMPLER = Refused("Shunter has no such sampler, and would answer differently without it")
_PER_REQUEST = "there is no default for it, so send `{}` in each request"
_SEVERAL = Refused("name the models, as in `shunter serve A B`, or list them in --config")
_PREFIX_CACHE = NoEffect(
    "one prefix cache serves all requests; see --cache-dir and --max-kv-blocks"
)
_LOCAL_PAGES = Refused("give whole origins, as in http://localhost:3000")
_DRAFT_FLAGS = (
    "threads= threads-batch= cpu-mask= cpu-range= cpu-strict= prio= poll= cpu-mask-batch="
    " cpu-strict-batch= prio-batch= poll-batch= override-tensor= cpu-moe n-cpu-moe= device="
)

_MODEL = (
    Rule("-hfr= -mu= --model-url=", Means("--model={}")),
    Rule("-mm= -mmu= --mmproj-url=", Means("--mmproj={}")),
    Rule("--no-mmproj-auto", Means("--no-mmproj")),
    Rule("--mmproj-auto", NoEffect("a model from the hub gets its projector anyway")),
    Rule("-hft= --hf-token=", rules.TOKEN),
    Rule("-dr= --docker-repo=", Refused("models come from the Hugging Face hub, or from files")),
    Rule("--offline", Refused("set HF_HUB_OFFLINE=1")),
    Rule("--check-tensors", NoEffect("`shunter verify` checks a model")),
    Rule("--override-kv=", rules.OWN_FILES),
    Rule(
        "--rope-scaling= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-orig-ctx="
        " --yarn-ext-factor= --yarn-attn-factor= --yarn-beta-slow= --yarn-beta-fast=",
        rules.OWN_ROPE,
    ),
    Rule("--lora= --lora-scaled=", Refused("name the adapter, as --lora-modules NAME=PATH")),
    Rule("--lora-init-without-apply", NoEffect("an adapter applies only to requests that name it")),
    Rule(
        "--control-vector= --control-vector-scaled= --control-vector-layer-range=",
        Refused("Shunter has no control vectors"),
    ),
    Rule("--image-min-tokens= --image-max-tokens=", rules.OWN_IMAGES),
    Rule("--video-fps= --video-timestamp-interval= --video-ffmpeg-dir=", rules.NO_VIDEO),
    Rule(
        "--embd-normalize=",
        Refused("vectors have length 1 if the model's files or a request's `normalize` say so"),
    ),
    Rule("--spm-infill", Refused("the model's special tokens decide the order of an infill")),
    Rule("-ser= --smart-expert-reduction=", Refused("it changes the model's answers")),
    Rule("--models-dir= --models-preset=", _SEVERAL),
    Rule("--models-max=", NoEffect("as many models stay loaded as memory has room for")),
    Rule("--models-autoload", AS_IT_IS),
    Rule("--no-models-autoload", Refused("one of several models loads at its first request")),
    Rule("--sleep-idle-seconds=", Means("--idle-seconds={}"), {"-1": AS_IT_IS}),
)

_HARDWARE = (
    Rule("-ngl= --gpu-layers= --n-gpu-layers=", rules.ONE_DEVICE, {"0": Means("--backend=cpu")}),
    Rule(
        "-dev= --device=",
        NoEffect("--backend chooses the kind of device, and CUDA_VISIBLE_DEVICES the GPU"),
        {"none cpu": Means("--backend=cpu")},
    ),
    Rule(
        "-ot= --override-tensor= -cmoe --cpu-moe -ncmoe= --n-cpu-moe= -ncffn= --n-cpu-ffn= -sm="
        " --split-mode= -ts= --tensor-split= -mg= --main-gpu= -kvo --kv-offload -nkvo --no-host"
        " --no-kv-offload --op-offload --no-op-offload --mmproj-offload --no-mmproj-offload"
        " -mmdev= --mmproj-device=",
        rules.ONE_DEVICE,
    ),
    Rule("--rpc=", rules.ONE_PROCESS),
    Rule(
        "-fa? --flash-attn? -no-fa --no-flash-attn --repack -nr --no-repack -bs --backend-sampling"
        " --warmup --no-warmup -fmoe --fused-moe -rtr --run-time-repack -mla= --mla-use= -amb="
        " --attention-max-batch=",
        rules.OWN_KERNELS,
    ),
    Rule("-tb= --threads-batch= --threads-http=", NoEffect("--threads sets the only pool")),
    Rule(
        "-C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= -Cb= --cpu-mask-batch= -Crb="
        " --cpu-range-batch= --cpu-strict-batch= --numa=",
        NoEffect("threads keep to the cores that `taskset` or `numactl` gives the process"),
    ),
    Rule("--prio= --prio-batch=", NoEffect("`nice` sets the priority")),
    Rule("--poll= --poll-batch=", NoEffect("threads choose how to wait")),
    Rule(
        "--mmap --no-mmap --mlock -lm= --load-mode= -lzm= --lazy-mode= -dio --direct-io -ndio"
        " --no-direct-io",
        NoEffect("weights are copied into ordinary memory, or streamed if they are experts"),
    ),
    Rule(
        "-fit? --fit? -fitt= --fit-target= -fitc= --fit-ctx=",
        NoEffect("sizes that no flag gives always follow the free memory"),
    ),
    Rule("-b= --mtmd-batch-max-tokens=", NoEffect("-ub, or --chunk-size, sets a step's tokens")),
    Rule("-cb --cont-batching", AS_IT_IS),
    Rule("-nocb --no-cont-batching", NoEffect("batching never changes an answer; see --parallel")),
)

_CACHE = (
    Rule(
        "-ctk= --cache-type-k= -ctv= --cache-type-v=",
        Refused("the KV cache has 16 bits, or 8 with q8_0, which is --kv-cache-dtype int8"),
        {
            "q8_0": Means("--kv-cache-dtype=int8"),
            "f16 bf16": Means("--kv-cache-dtype=auto"),
            "f32": Means("--dtype=float32 --kv-cache-dtype=auto"),
        },
    ),
    Rule("--cache-prompt", AS_IT_IS),
    Rule("--no-cache-prompt", Means("--no-prefix-caching")),
    Rule("--cache-reuse=", NoEffect("only exact prefixes are reused, so a hit changes no answer")),
    Rule(
        "-dt= --defrag-thold= -cram= --cache-ram= -kvu --kv-unified -no-kvu --no-kv-unified"
        " --cache-idle-slots --no-cache-idle-slots -sps= --slot-prompt-similarity= --swa-full"
        " --slot-save-path=",
        _PREFIX_CACHE,
    ),
    Rule(
        "-ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step=",
        NoEffect("states are kept where prompts branch; see --max-snapshots"),
    ),
    Rule("--kv-unified-per-slot=", Means("--max-model-len={}")),
    Rule(
        "--context-shift",
        Refused("an answer ends with the window. A chat that does not fit loses its oldest turns"),
    ),
    Rule(
        "--no-context-shift --keep=",
        NoEffect("the context never shifts. --no-context-management also keeps old turns"),
    ),
)

_SAMPLING = (
    Rule("-s=", Means("--seed={}")),
    Rule(
        "--samplers= --sampler-seq= --sampling-seq=",
        Refused("samplers have one order here. --top-k 0, --top-p 1 and the like turn one off"),
    ),
    Rule(
        "--repeat-last-n=",
        Refused("penalties count every token. Leave it out, or the penalties too"),
        {"-1": AS_IT_IS},
    ),
    Rule(
        "--dry-multiplier= --xtc-probability= --dynatemp-range= --mirostat=",
        _NO_SAMPLER,
        {"0": AS_IT_IS},
    ),
    Rule("--top-nsigma= --top-n-sigma=", _NO_SAMPLER, {"-1 0": AS_IT_IS}),
    Rule("--adaptive-target=", _NO_SAMPLER, {"-1": AS_IT_IS}),
    Rule("--tfs=", _NO_SAMPLER, {"1": AS_IT_IS}),
    Rule(
        "--dry-base= --dry-allowed-length= --dry-penalty-last-n= --dry-sequence-breaker="
        " --xtc-threshold= --dynatemp-exp= --mirostat-lr= --mirostat-ent= --adaptive-decay=",
        NoEffect("it tunes a sampler that is off"),
    ),
    Rule("--ignore-eos", Refused(_PER_REQUEST.format("ignore_eos"))),
    Rule("-l= --logit-bias=", Refused(_PER_REQUEST.format("logit_bias"))),
    Rule("--grammar= --grammar-file=", Refused(_PER_REQUEST.format("grammar"))),
    Rule(
        "-j= --json-schema= -jf= --json-schema-file=",
        Refused(_PER_REQUEST.format("response_format")),
    ),
    Rule("-r= --reverse-prompt=", Refused(_PER_REQUEST.format("stop"))),
    Rule("-sp --special", Refused(_PER_REQUEST.format("skip_special_tokens: false"))),
    Rule("-e --escape --no-escape", NoEffect("it is for a prompt that a flag gives")),
)

_CHAT = (
    Rule("--jinja", NoEffect("chats always use the model's Jinja template")),
    Rule("--no-jinja", Refused("there are no templates but Jinja ones; see --chat-template")),
    Rule(
        "--reasoning-format=",
        Refused("a thought is always given apart from the answer, in `reasoning_content`"),
        {"auto deepseek": AS_IT_IS},
    ),
    Rule(
        "-rea? --reasoning?",
        Refused("it takes on, off or auto"),
        {
            " ".join(rules.ON): Means("--think"),
            " ".join(rules.OFF): Means("--no-think"),
            "auto": AS_IT_IS,
        },
    ),
    Rule("--reasoning-budget-message=", Refused("a thought is closed by its end tag alone")),
    Rule(
        "--reasoning-preserve --no-reasoning-preserve",
        Refused("give the template's own variable for that in --chat-template-kwargs"),
    ),
    Rule("--skip-chat-parsing", Refused(rules.ALWAYS_PARSED.reason)),
    Rule("--prefill-assistant", Refused(_PER_REQUEST.format("continue_final_message"))),
    Rule("--no-skip-chat-parsing --no-prefill-assistant", AS_IT_IS),
)

_SPECULATION = (
    Rule(
        "-md= --model-draft= --spec-draft-model= -hfd= -hfrd= --hf-repo-draft= --spec-draft-hf=",
        Means("--draft-model={}"),
    ),
    Rule("--draft-n= --draft-max= --spec-draft-n-max=", Means("--draft={}")),
    Rule(
        "--spec-type=",
        NoEffect("n-grams, a drafting layer and --draft-model are all used; see --speculative"),
        {"none": Means("--speculative=off"), "draft-mtp mtp": Means("--speculative=mtp")},
    ),
    Rule(
        "--spec-default --draft-min= --draft-n-min= --spec-draft-n-min= --draft-p-min="
        " --spec-draft-p-min= --draft-p-split= --spec-draft-p-split= --spec-ngram-mod-n-min="
        " --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= -lcs= --lookup-cache-static= -lcd="
        " --lookup-cache-dynamic= --spec-draft-backend-sampling --no-spec-draft-backend-sampling "
        + " ".join(
            f"--spec-ngram-{kind}{size}="
            for kind in ("", "simple-", "map-k-", "map-k4v-")
            for size in ("size-n", "size-m", "min-hits")
        ),
        rules.DRAFTS,
    ),
    Rule(
        "-td= -tbd= -Cd= -Crd= -Cbd= -otd= -cmoed -ncmoed= --spec-draft-ncmoe= -devd= -ngld="
        " --spec-draft-ngl= --gpu-layers-draft= --n-gpu-layers-draft= -cd= --ctx-size-draft="
        " -ctkd= -ctvd= --spec-draft-type-k= --spec-draft-type-v= --cache-type-k-draft="
        " --cache-type-v-draft= "
        + " ".join(
            f"--spec-draft-{name}{mark} --{name}-draft{mark}"
            for name, mark, _ in (each.partition("=") for each in _DRAFT_FLAGS.split())
        ),
        NoEffect("a draft model runs with the model's own settings"),
    ),
    Rule("--spec-synth-len= --spec-synth-rates=", Refused("it changes the model's answers")),
)

_SERVER = (
    Rule("--cors-origins=", Means("--allowed-origins={}"), {"localhost": _LOCAL_PAGES}),
    Rule(
        "--cors-methods= --cors-headers= --cors-credentials --no-cors-credentials",
        NoEffect("an allowed origin may use every method and header, and no cookies"),
    ),
    Rule("--ssl-key-file= --ssl-cert-file=", rules.NO_TLS),
    Rule("--api-prefix=", rules.NO_PREFIX),
    Rule("--reuse-port", Refused("`shunter route` puts several servers behind one port")),
    Rule("--sse-ping-interval=", Means("--sse-keep-alive={}"), {"-1": Means("--sse-keep-alive=0")}),
    Rule("-to= --timeout=", NoEffect("an answer has no time limit, and slow clients a fixed one")),
    Rule("--metrics --no-slots --ui --webui --perf --no-agent -no-ag", AS_IT_IS),
    Rule("--no-ui-mcp-proxy --no-webui-mcp-proxy --no-log-jsonl", AS_IT_IS),
    Rule("--no-perf", NoEffect("`timings` cost nothing")),
    Rule("--slots", NoEffect("there are no slots; /v1/monitor shows the queue")),
    Rule("--props", NoEffect("/props can be read, and never written")),
    Rule("--tags=", NoEffect("a model has no tags")),
    Rule(
        "--no-ui --no-webui --path= --ui-config= --webui-config= --ui-config-file="
        " --webui-config-file=",
        NoEffect("Shunter's own page is always served, and calls the API as any client does"),
    ),
    Rule(
        "--tools= --tools-runtime= --mcp-servers-config= --mcp-servers-json= -ag --agent"
        " --ui-mcp-proxy --webui-mcp-proxy",
        rules.NO_CODE,
    ),
    Rule(
        "--media-path= --allowed-local-media-path=",
        Refused("a request cannot name a local file; send an image as a data: URL"),
    ),
    Rule("--log-jsonl", Means("--log-json")),
    Rule(
        "--log-disable --log-file= --log-colors? -v --verbose --log-verbose -lv= --verbosity="
        " --log-verbosity= --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps"
        " --verbose-prompt --log-format=",
        rules.ONE_LOG,
    ),
    Rule("--log-prompts-dir=", NoEffect("callers' text is never logged")),
    Rule("--usage", Refused("give --help")),
    Rule("--version", Refused("run `shunter --version`")),
    Rule("-cl --cache-list", Refused("run `shunter list`")),
    Rule("--list-devices", Refused("the log names the device at each start")),
    Rule("--completion-bash", Refused("Shunter has no completion script")),
)


def _preset(name: str, repository: str, port: int, flags: str = "") -> Rule:
    return Rule(name, Means(f"--model=ggml-org/{repository} --port={port} {flags}", preset=True))


_SMALL_CODER = "--draft-model=ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF"
_GPT_OSS = "--temp=1 --top-p=1 --top-k=0"
_PRESETS = (
    _preset("--embd-gemma-default", "embeddinggemma-300M-qat-q4_0-GGUF", 8011, "--embeddings"),
    _preset("--fim-qwen-1.5b-default", "Qwen2.5-Coder-1.5B-Q8_0-GGUF", 8012),
    _preset("--fim-qwen-3b-default", "Qwen2.5-Coder-3B-Q8_0-GGUF", 8012),
    _preset("--fim-qwen-7b-default", "Qwen2.5-Coder-7B-Q8_0-GGUF", 8012),
    _preset("--fim-qwen-7b-spec", "Qwen2.5-Coder-7B-Q8_0-GGUF", 8012, _SMALL_CODER),
    _preset("--fim-qwen-14b-spec", "Qwen2.5-Coder-14B-Q8_0-GGUF", 8012, _SMALL_CODER),
    _preset("--fim-qwen-30b-default", "Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF", 8012),
    _preset("--gpt-oss-20b-default", "gpt-oss-20b-GGUF", 8013, _GPT_OSS),
    _preset("--gpt-oss-120b-default", "gpt-oss-120b-GGUF", 8013, f"{_GPT_OSS} --min-p=0.01"),
    _preset("--vision-gemma-4b-default", "gemma-3-4b-it-qat-GGUF", 8014),
    _preset("--vision-gemma-12b-default", "gemma-3-12b-it-qat-GGUF", 8014),
)

RULES = (*_MODEL, *_HARDWARE, *_CACHE, *_SAMPLING, *_CHAT, *_SPECULATION, *_SERVER, *_PRESETS)
