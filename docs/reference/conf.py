"""Sphinx's settings for the API reference, which is made of the docstrings."""

project = "iwarp"
extensions = ["sphinx.ext.autodoc"]
default_role = "code"
autodoc_default_options = {
    "undoc-members": True,  # fields, which their class's docstring describes
    "inherited-members": "BaseException,OSError,str,tuple,Packet,DefaultSession",
    "exclude-members": "aliastypes,fields_desc,payload_guess",  # scapy's
}
html_theme_options = {"page_width": "70em", "sidebar_width": "16em"}
