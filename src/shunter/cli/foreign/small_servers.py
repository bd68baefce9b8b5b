"""The flags of vllm-i64 and bmoe-server."""

from shunter.cli.foreign.rules import NO_CODE, ONE_PROCESS, OWN_KERNELS, NoEffect, Refused, Rule

RULES = (
    # vllm-i64
    Rule("--compile --no-cuda-graphs", OWN_KERNELS),
    Rule("--enable-swap", NoEffect("pre-empted requests resume from the prefix cache")),
    Rule("--speculative-model=", NoEffect("name the draft with --draft-model")),
    Rule("--tp= --pp= --disaggregated", ONE_PROCESS, {"1": NoEffect(ONE_PROCESS.reason)}),
    Rule("--rag-index=", Refused("Shunter has no retrieval")),
    Rule("--sandbox --no-model", NO_CODE),
    # bmoe-server
    Rule("--chatml", NoEffect("chats always use the model's template")),
    Rule("--dense-weights=", NoEffect("they are always a private, packed copy")),
    Rule("--force-cache", NoEffect("an expert cache of any size works")),
    Rule("--mtp", NoEffect("a drafting layer is used if there is one; see --speculative")),
    Rule("--overlap", NoEffect("reads always overlap with compute")),
    Rule("--prefetch=", NoEffect("experts are read ahead whenever they are known")),
    Rule("--drop-cold-experts= --n-expert-used=", Refused("it changes the model's answers")),
)
