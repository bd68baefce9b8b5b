"""The model and its defaults, as llama-server describes them."""

from fastapi import APIRouter

from shunter.http.calls import KEYED
from shunter.protocols.llama_server.props import Props, default_params, template_caps
from shunter.server.service import AnyModel, TextService

router = APIRouter(dependencies=[KEYED])


@router.get("/props")
async def props(service: AnyModel) -> Props:
    """The window, the defaults of requests and the chat template, in llama-server's shape."""
    prompter = service.prompter
    special, images = prompter.vocabulary.special_tokens, bool(service.runtime.model.vision)
    generates = isinstance(service, TextService)
    return Props(
        default_generation_settings={
            "params": default_params(prompter.task.sampling),
            "n_ctx": service.engine.context,
        },
        total_slots=service.engine.limits.sequences,
        model_alias=service.name,
        model_path=service.name,
        modalities={"vision": images, "video": False, "audio": False},
        chat_template=prompter.template.source if generates and prompter.can_chat else "",
        chat_template_caps=template_caps(prompter, generates=generates),
        bos_token=special.get("bos_token", ""),
        eos_token=special.get("eos_token", ""),
        build_info=f"shunter-{service.version}",
        endpoint_slots=False,
        endpoint_props=False,
        endpoint_metrics=True,
        is_sleeping=False,
    )
