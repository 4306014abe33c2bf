"""What any program needs and any layer may use: errors, files, units, formats and limits.

Nothing here knows of models, engines or caches.
"""
