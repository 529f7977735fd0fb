import skctx

project, release = "skctx", skctx.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "py:obj"
myst_heading_anchors = 2
napoleon_custom_sections = [("Attributes", "params_style")]  # the default drops the trailing underscore
suppress_warnings = ["ref.ref"]  # inherited docstrings refer to scikit-learn's own guide
napoleon_use_param = False
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator",
    # scikit-learn documents these.
    "exclude-members": ",".join(
        ["get_params", "set_params", "set_output", "get_metadata_routing", "set_fit_request", "set_score_request"]
    ),
}
