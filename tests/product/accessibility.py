"""axe-core's check of a page as it stands."""

from axe_playwright_python.base import AxeResults
from axe_playwright_python.sync_playwright import Axe


def accessible(page):
    """Fails on any breach of WCAG 2.2 AA or of axe's best practices, contrast included."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    tags = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa", "best-practice"]
    # `Axe.run` would load axe for each check, and bring back every rule that passed.
    violations = page.evaluate(
        "async options => (await axe.run(options)).violations",
        {"runOnly": tags, "resultTypes": ["violations"]},
    )
    assert not violations, AxeResults({"violations": violations}).generate_report()
