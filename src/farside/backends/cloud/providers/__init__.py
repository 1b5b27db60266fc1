"""What differs between the clouds: launching, listing and ending machines."""
