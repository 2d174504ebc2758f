"""The ledger: a permanent record of the privacy that has been spent on each sensitive dataset.

Privacy loss adds up over all the runs on the same people. So a run is entered before it reads any data, and
no entry is ever changed or refunded. `store` holds the entries, and `ledger` decides which are allowed.
`pointer` finds a dataset's ledger from any workspace, `overlap` detects datasets that share people, and
`joining` makes them share a ledger.
"""
