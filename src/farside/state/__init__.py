"""The stored format: the state folder, job folders, blobs and object stores."""
