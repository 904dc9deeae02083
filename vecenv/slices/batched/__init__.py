"""Steps known envs and wrappers for a whole slice at once, with the same results to the bit.

A *layer* is the batched form of one wrapper, or of the env itself, which is the *core*. The layers
of a slice are its *stack*. They hold no state: that stays in the real objects, whose own code can
take over any step, on the *plain path*.

To *examine* the envs is to find their layers (`forms.py`, `known.py`), and to *review* them is to
check that they still fit (`watch.py`). Start reading at `slice.py`, and then `stack.py`.
"""
