"""From files and tables to a `Trace`.

files -> byte streams -> JSON scanner --+
                                        +-> tapes -> a format's columns -> trace
Parquet, CSV, Arrow and polars tables --+
"""
