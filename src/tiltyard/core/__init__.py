"""What every other package needs: errors, settings, hashes, stored records, safe writes, plug-ins and the console.

Files are written through three layers. `storage` writes JSON records and logs. It calls `safe_files`, which replaces
only what Tiltyard wrote, and that asks `manifest`, the list of such files in each folder.

In `keys`, a key is a secret, such as an API key. `migrations` reads what earlier releases stored.
"""
