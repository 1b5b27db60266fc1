"""What differs between the clouds: their catalogs, and launching, listing and ending machines."""

# farside's own providers. Each has a job option of its name; a plug-in's settings go in `settings`.
BUILT_IN_PROVIDERS = ("ec2", "gce")
