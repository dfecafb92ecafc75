"""`uffc serve`: a page on which things are painted over and removed, and IOPaint's API."""
