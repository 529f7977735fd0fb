"""Tables and plots that show which layer to use and what a model's predictions depend on."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
