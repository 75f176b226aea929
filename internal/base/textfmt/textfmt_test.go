package textfmt

import (
	"testing"
	"time"
)

func TestPhrases(t *testing.T) {
	for i, c := range []struct{ got, want string }{
		{Count(0, "node"), "0 nodes"},
		{Count(1, "node"), "1 node"},
		{JoinFirst([]string{"a", "b"}, 2), "a, b"},
		{JoinFirst([]string{"a", "b", "c"}, 2), "a, b and 1 more"},
		{JoinOr([]string{"a"}), "a"},
		{JoinOr([]string{"a", "b", "c"}), "a, b or c"},
		{Truncate("abc", 3), "abc"},
		{Truncate("abcd", 3), "abc…"},
		{Truncate("a日本", 3), "a…"},
		{Truncate("a\xffb", 3), "a?b"},
		{Truncate("\x80\x80\x80", 2), "…"},
		{Suggest("cuont", []string{"count"}, "; no"), `; did you mean "count"?`},
		{Suggest("image", []string{"count"}, "; no"), "; no"},
	} {
		if c.got != c.want {
			t.Errorf("case %d: got %q, want %q", i, c.got, c.want)
		}
	}
}

func TestDurationIsSpelledAsTyped(t *testing.T) {
	for _, typed := range []string{"0s", "20ms", "1.5s", "10s", "1m", "10m", "1m30s", "1h", "1h10m", "1h0m10s", "240h"} {
		d, _ := time.ParseDuration(typed)
		if Duration(d) != typed {
			t.Errorf("%s is spelled %s", typed, Duration(d))
		}
	}
}

func TestNearest(t *testing.T) {
	candidates := []string{"web2", "web1", "status", "start", "stop", "memory", "datacenters", "ui", "x"}
	for given, want := range map[string]string{
		"memroy": "memory",
		"MEMORY": "memory",
		"statsu": "status",
		"data":   "datacenters",
		"web":    "web1", // a tie does not depend on the candidates' order
		"da":     "",
		"volume": "",
		"ps":     "",
		"y":      "",
		"iu":     "ui",
		"":       "",
	} {
		if got := Nearest(given, candidates); got != want {
			t.Errorf("Nearest(%q) = %q, want %q", given, got, want)
		}
	}
}
