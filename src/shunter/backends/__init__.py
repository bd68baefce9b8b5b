"""Back ends run plans. `base` is what they offer, and `step` is what they are asked to do."""
