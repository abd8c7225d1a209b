"""The tests that hold the manual to the code, and the tools that keep its outputs fresh."""
