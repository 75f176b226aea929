package cluster

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// rollOf reads V as a voter and L as a learner: in lower case if dead, followed
// by ! if overdue, by ? if starting and by * if damaged. The first leads.
func rollOf(text string) (r roll) {
	for _, letter := range text {
		switch letter {
		case '!':
			r[len(r)-1].vigour = overdue
		case '?':
			r[len(r)-1].vigour = starting
		case '*':
			r[len(r)-1].damaged = true
		default:
			m := member{id: uint64(len(r) + 1), learner: letter == 'L' || letter == 'l', leader: len(r) == 0, vigour: dead}
			if letter == 'L' || letter == 'V' {
				m.vigour = alive
			}
			r = append(r, m)
		}
	}
	return r
}

func (r roll) String() string {
	var text strings.Builder
	for _, m := range r {
		letter := map[bool]string{false: "v", true: "l"}[m.learner]
		if m.vigour >= starting {
			letter = strings.ToUpper(letter)
		}
		text.WriteString(letter + map[vigour]string{overdue: "!", starting: "?"}[m.vigour])
		if m.damaged {
			text.WriteString("*")
		}
	}
	return text.String()
}

// settle takes steps until there is none. A voter that is alive comes back as a learner.
func settle(t interface{ Fatalf(string, ...any) }, r roll) roll {
	for range 20 {
		before := r
		switch move, who := nextStep(r); move {
		case stay:
			return r
		case promote:
			r = slices.Clone(r)
			r[slices.Index(r, who)].learner = false
		default:
			if who.leader {
				t.Fatalf("%s: the leader unseats itself", r)
			}
			if r = r.without(who.id); who.vigour == alive && r.seatsFree() > 0 {
				who.learner, who.damaged = true, false
				r = append(r, who)
			}
		}
		if r.tolerance() < 0 {
			t.Fatalf("from %s to %s costs the quorum", before, r)
		}
	}
	t.Fatalf("%s does not come to rest", r)
	return nil
}

func TestTheVotersComeToRest(t *testing.T) {
	for from, want := range map[string]string{
		"V":          "V",
		"VL":         "VL", // two voters are worse than one
		"VLl":        "VLl",
		"VLL":        "VVV",
		"VLLL":       "VVVL",
		"VLLLL":      "VVVVV",
		"VV":         "VL",
		"VVL?":       "VVL?", // the third is on its way
		"VVVV":       "VVVL",
		"VVVv":       "VVV",
		"VVvL":       "VVvL", // it may be back soon
		"VVv!":       "VVv!", // with no replacement, nothing is gained
		"VVv!L":      "VVV",
		"VVv!L?":     "VVv!L?",
		"VVVVv!L":    "VVVVV",
		"VVVv!v!LL":  "VVVVV",
		"VVVv!v!":    "VVV",
		"VVVVVL":     "VVVVV",
		"VVVl!":      "VVV",
		"Vv!v!LL":    "Vv!v!LL", // no quorum
		"VVvLL":      "VVvVV",
		"VVVv!v!L?L": "VVVv!L?V",
		"VVV*":       "VVV",
		"VVVV*V*":    "VVVVV",
		"VL*L":       "VVV",
		"VV*v":       "VV*v", // the quorum needs its vote
		"VV*v!L":     "VVV",
	} {
		if got := settle(t, rollOf(from)).String(); got != want {
			t.Errorf("%s comes to rest as %s, want %s", from, got, want)
		}
	}
}

func TestNoStepCostsQuorum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		voters := rapid.SliceOfN(rapid.SampledFrom([]string{"V", "V", "V*", "v", "v!"}), 0, 4).Draw(t, "voters")
		learners := rapid.SliceOfN(rapid.SampledFrom([]string{"L", "L", "L*", "l", "l!"}), 0, 4).Draw(t, "learners")
		r := rollOf("V" + strings.Join(voters, "") + strings.Join(learners, ""))
		if r.tolerance() < 0 {
			return
		}
		rest := settle(t, r)
		if n := len(rest.allVoters()); n%2 == 0 || n > maxSeats || rest.seatsFree() < 0 {
			t.Fatalf("%s comes to rest as %s", r, rest)
		}
	})
}
