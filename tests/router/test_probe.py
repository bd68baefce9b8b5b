"""What the router makes of an engine's `/metrics`."""

import asyncio

import aiohttp
import pytest

from shunter.router.probe import Probe
from shunter.router.settings import RouterSettings, Target
from tests.router.support import stand_in

VLLM = b"""# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a} 7 \\"b"} 2.0
vllm:num_requests_running{engine="1",model_name="a"} 1e1 1700000000000
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 3.0
vllm:cache_config_info{num_cpu_blocks="None",num_gpu_blocks="512"} 1.0
"""


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (VLLM, (15, 512)),
        (b"llamacpp:requests_processing 4\r\nllamacpp:requests_deferred 1\r\n", (5, 0)),
        (b'vllm:cache_config_info{num_gpu_blocks="None"} 1\nvllm:num_requests_running 1', (1, 0)),
        (b"vllm:num_requests_running NaN", (0, 0)),
        (b"vllm:num_requests_running +Inf", (0, 0)),
        (b"vllm:num_requests_running -3", (0, 0)),
        (b"vllm:num_requests_running", (0, 0)),
        (b'vllm:num_requests_running{a="\xff', (0, 0)),
        (b"<html>", (0, 0)),
    ],
)
def test_load_and_cache_size_are_read_and_nonsense_counts_as_nothing(page, expected):
    async def gauges(url):
        async with aiohttp.ClientSession() as http:
            return await Probe(http, Target(url), RouterSettings()).gauges()

    with stand_in({"/metrics": lambda _: [page]}) as engine:
        assert asyncio.run(gauges(engine.url)) == expected
