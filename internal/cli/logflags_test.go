package cli

import (
	"testing"
	"time"
)

func TestLogTimesAreReadAsPeopleTypeThem(t *testing.T) {
	now := time.Date(2027, 1, 31, 12, 0, 0, 0, time.FixedZone("", 2*60*60))
	for text, want := range map[string]string{
		"1h30m":                    "2027-01-31T08:30:00.000Z",
		"3d":                       "2027-01-28T10:00:00.000Z",
		"11:00":                    "2027-01-31T09:00:00.000Z",
		"23:15:30":                 "2027-01-30T21:15:30.000Z",
		"2027-01-05":               "2027-01-04T22:00:00.000Z",
		"2027-01-05 14:05":         "2027-01-05T12:05:00.000Z",
		"2027-01-05t14:05z":        "2027-01-05T14:05:00.000Z",
		"2027-01-05T14:05:06.789Z": "2027-01-05T14:05:06.789Z",
		"-5m":                      "",
		"5":                        "",
		"yesterday":                "",
		"2027-02-30":               "",
		"":                         "",
	} {
		got, ok := parseLogTime(text, now)
		if ok != (want != "") || ok && formatLogTime(got) != want {
			t.Errorf("%q is %s (%t), want %q", text, got, ok, want)
		}
	}
}
