"""The compiler's front end: from a cell in plain PyTorch to a `Program`. nn/scan_capture.py and nn/fusion.py drive it.

capture/          has Dynamo capture one step of a cell, guards all that the step depends on, and checks the capture
aten/             records the captured step as a graph of ATen operators, and runs parts of that for all steps at once
distribution.py   finds the step's recurrences
cutting.py        gives each to the kernels or to the general engine
lowering/         turns a recurrence into the IR
program.py        adds the maps and projections between the recurrences
"""
