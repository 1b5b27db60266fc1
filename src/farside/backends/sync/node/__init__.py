"""The part of that which runs beside the job."""
