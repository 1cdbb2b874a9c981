"""Sphinx's settings for the API reference, which is made of the docstrings."""

project = "iwarp"
extensions = ["sphinx.ext.autodoc"]
default_role = "code"
autodoc_default_options = {"exclude-members": "aliastypes,fields_desc,payload_guess"}  # scapy's
html_theme_options = {"page_width": "70em", "sidebar_width": "16em"}

HANDED_OUT = "Batch", "Listener", "MemoryRegion", "Request", "Server"


def hide_private_constructors(app, what, name, *rest):
    return ("", None) if what == "class" and name.rpartition(".")[2] in HANDED_OUT else None


def setup(app):
    app.connect("autodoc-process-signature", hide_private_constructors)
