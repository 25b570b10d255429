"""The compiler's front end: from a cell in plain PyTorch to an `ir.Step`, and the torch calls around it.

capture/     has Dynamo capture one step of a cell, and guard all that the step depends on
aten/        records the captured step as a graph of ATen operators, and runs parts of that graph for all steps at once
lowering/    turns the part that has to run step by step into the IR
program.py   puts those passes in order, and runs the result
"""
