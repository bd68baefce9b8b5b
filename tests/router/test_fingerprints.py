"""Engines under one name should answer alike."""

from tests.router.support import engine, metric, route, stand_in, statuses
from tests.support.server import wait_for


def test_an_engine_that_differs_from_its_fellows_is_reported_until_they_go():
    with (
        engine(events=False) as first,
        engine(events=False) as second,
        engine("--quantization", "int8", events=False) as odd,
        stand_in() as foreign,
        route([odd, first, second, foreign]) as router,
    ):

        def mismatched():
            return [url for url, each in statuses(router).items() if each["fingerprint_mismatch"]]

        assert mismatched() == [odd.url]
        health = router.get("/health").json
        assert (health["status"], health["fingerprint_mismatches"]) == ("degraded", 1)
        assert metric(router, "shunter_router_fingerprint_mismatch", backend=odd.url) == 1
        assert "ERROR Fingerprint mismatch" in router.log
        assert statuses(router)[odd.url]["system_fingerprint"] in router.log

        first.process.kill()
        second.process.kill()
        wait_for(lambda: router.get("/health").json["healthy_backends"] == 2)
        assert mismatched() == []
