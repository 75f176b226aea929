package schedule

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // A node may have no zone files.
)

var (
	// zoneName keeps out paths, and the lower-case extras in a machine's zone
	// directory (localtime, posixrules, right/), which differ between servers.
	zoneName = regexp.MustCompile(`^[A-Z][\w+-]*(/[A-Z][\w+-]*)*$`)
	zoneWord = regexp.MustCompile(`[a-z]+`)

	// zoneCache maps a name to its *time.Location. One takes kilobytes, and
	// thousands of schedules name the same few.
	zoneCache sync.Map
)

// irregularWords are the words of zone names that are not simply capitalized.
var irregularWords = map[string]string{
	"us": "US", "utc": "UTC", "gmt": "GMT", "of": "of", "es": "es", "au": "au",
	"mcmurdo": "McMurdo", "dumontdurville": "DumontDUrville",
}

// LoadZone returns the IANA time zone of that name, forgiving case and spaces.
// The empty name is UTC.
func LoadZone(name string) (*time.Location, error) {
	typed := strings.ReplaceAll(strings.Join(strings.Fields(name), "_"), "_/_", "/")
	if typed == "" {
		return time.UTC, nil
	}
	if strings.EqualFold(typed, "local") || strings.EqualFold(typed, "localtime") {
		return nil, fmt.Errorf(`time zone %q could differ from server to server; name the zone, such as "Europe/Berlin"`, name)
	}

	for _, spelling := range []string{typed, capitalize(typed), strings.ToUpper(typed)} {
		if loc, ok := zoneCache.Load(spelling); ok {
			return loc.(*time.Location), nil
		}
		if !zoneName.MatchString(spelling) {
			continue
		}
		if loc, err := time.LoadLocation(spelling); err == nil {
			zoneCache.Store(spelling, loc)
			return loc, nil
		}
	}
	return nil, fmt.Errorf(`unknown time zone %.80q; use an IANA name, such as "America/New_York" or "UTC"`, name)
}

// capitalize spells a name as most zones are spelled: "america/new_york" is "America/New_York".
func capitalize(name string) string {
	return zoneWord.ReplaceAllStringFunc(strings.ToLower(name), func(word string) string {
		if spelling, ok := irregularWords[word]; ok {
			return spelling
		}
		return strings.ToUpper(word[:1]) + word[1:]
	})
}
