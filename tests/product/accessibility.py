"""axe-core's check of a page as it stands."""

from axe_playwright_python.sync_playwright import Axe


def accessible(page):
    """Fails on any breach of WCAG 2.2 AA or of axe's best practices, contrast included."""
    tags = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa", "best-practice"]
    results = Axe().run(page, options={"runOnly": tags, "resultTypes": ["violations"]})
    assert results.violations_count == 0, results.generate_report()
