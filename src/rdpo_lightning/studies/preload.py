"""What the fork server imports once. Importing it in every worker would take seconds each time.

None of these modules may initialize CUDA, because a forked process could not use it afterwards.
"""

import atexit
import gc
from importlib import import_module

_MODULE_NAMES = ("rdpo_lightning.studies.trial", "peft", "chardet", "torch.utils.tensorboard")

gc.disable()
for _module_name in _MODULE_NAMES:
    import_module(_module_name)
# A worker's collections would otherwise traverse these objects, and so copy the pages that hold them.
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # Triton's bindings report frozen objects as leaks when the server exits.
