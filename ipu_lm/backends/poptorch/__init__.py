"""Runs a pipelined Program on IPUs through PopTorch."""
