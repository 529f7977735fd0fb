"""Contextual word representations as scikit-learn estimators."""

import lazy_loader

from skctx._utils import migrations, temporary

__version__ = "0.1.0"
# __init__.pyi lists the public names. Each is imported on first use, because most import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

migrations.register_moved_modules()
temporary.register_cleanup()
