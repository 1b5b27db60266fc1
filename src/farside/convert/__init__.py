"""Converts the job files of other tools into farside's own."""
