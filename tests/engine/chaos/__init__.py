"""Strikes a run with faults at random moments, and checks every transition.

The seed fixes the faults, their victims and the delays between them; where each lands is up to the
scheduler. Run it as `python -m tests.engine.chaos FRONT MODE CONTEXT FAULTS SEED [KIND ...]`.
"""
