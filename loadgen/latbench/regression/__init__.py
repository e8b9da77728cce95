"""The regression gate, which compares a result with earlier runs. Start reading at `gate.py`.

A result is reduced to figures (`stage_metrics`). Each figure gets a baseline from the history (`baseline`) and a
band of noise around it (`band`), and is judged by that (`findings`). `unjudged` explains those that could not be.
A regression stands only if a second run repeats it (`confirmation`).
"""
