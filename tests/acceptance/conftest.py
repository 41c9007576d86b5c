from support.browser import browser, page, site  # noqa: F401
