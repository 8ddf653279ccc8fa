# MOVED
from raycap.web.report.pages import (  # noqa: F401
    audit_page,
    check_page_file,
)
