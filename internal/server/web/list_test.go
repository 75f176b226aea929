package web

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestListLinksKeepTheFiltersAndStayInRange(t *testing.T) {
	all := make([]int, 120)
	for _, test := range []struct {
		query          string
		shown          int
		previous, next string
	}{
		{"", 50, "", "?from=50"},
		{"from=50&q=web", 50, "?from=0&q=web", "?from=100&q=web"},
		{"from=100", 20, "?from=50", ""},
		{"from=7", 50, "?from=0", "?from=57"},
		{"from=500", 0, "?from=70", ""},
		{"from=99999999999", 0, "?from=70", ""},
		{"from=-1", 50, "", "?from=50"},
	} {
		r := &request{httpRequest: httptest.NewRequest(http.MethodGet, "/jobs?"+test.query, nil)}
		query := r.listQuery()
		l := newList(r, query, applyOffsetAndLimit(query, all), uint32(len(all)))
		if len(l.Items) != test.shown || l.Previous != test.previous || l.Next != test.next {
			t.Errorf("%q shows %d with the links %q and %q, want %+v", test.query, len(l.Items), l.Previous, l.Next, test)
		}
	}
}
