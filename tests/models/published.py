"""The settings of published models, by repository."""

from tests.support import gemmas, hybrids

PUBLISHED = {
    **gemmas.PUBLISHED,
    **hybrids.PUBLISHED,
}
