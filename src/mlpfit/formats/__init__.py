"""Reading and writing nets in other tools' formats.

`files` has `load` and `save`, and each tool has a module or package. A writer interprets
`net.graph`, and refuses an operation that it does not know. A reader gives one step after another
to a `builder`, by way of `flow` and `chain` if the model is a graph of operations. Where the
original can be run, `comparing` then checks the net against it.
"""
