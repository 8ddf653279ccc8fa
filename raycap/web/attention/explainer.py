# MOVED
from raycap.web.attention import Explainer, Explanation, text_spans  # noqa: F401
