"""Where the time of a call goes, by the simulator's estimate or by measurement.

`events` is what a report is made from, and `totals` adds that up. `text`, `page` and `perfetto`
are its forms, and `report.Report` is what users hold.
"""
