"""Recorded traffic: reads it, compiles it to a `Trace`, stores that, and describes it.

    files -> byte streams -> JSON scanner --+
                                            +-> token batches -> a format's columns -> trace
    Parquet, CSV, Arrow and polars tables --+

`io` has the steps up to the batches, `formats` makes the columns, and read.py runs them all.
"""
