package membership

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"muster/cluster/internal/etcdnode"
	"muster/internal/testing/property"
)

// parseList reads V as a voter and L as a learner. A letter is in lower case if the member is
// dead. It is followed by ! if overdue, by ? if starting and by * if damaged. The first member leads.
func parseList(text string) memberList {
	var list memberList
	for _, letter := range text {
		last := len(list) - 1
		switch letter {
		case '!':
			list[last].health = overdue
		case '?':
			list[last].health = starting
		case '*':
			list[last].damaged = true
		default:
			m := member{id: uint64(len(list) + 1), learner: letter == 'L' || letter == 'l', leader: len(list) == 0, health: dead}
			if letter == 'L' || letter == 'V' {
				m.health = alive
			}
			list = append(list, m)
		}
	}
	return list
}

// String is the inverse of parseList.
func (l memberList) String() string {
	voterText := map[health]string{overdue: "v!", dead: "v", starting: "V?", alive: "V"}
	learnerText := map[health]string{overdue: "l!", dead: "l", starting: "L?", alive: "L"}

	var text strings.Builder
	for _, m := range l {
		if m.learner {
			text.WriteString(learnerText[m.health])
		} else {
			text.WriteString(voterText[m.health])
		}
		if m.damaged {
			text.WriteString("*")
		}
	}
	return text.String()
}

// apply returns the list after a step. A member that is removed while it is alive comes back as a learner, if there is room.
func apply(list memberList, next step) memberList {
	if next.action == promote {
		list = slices.Clone(list)
		list[slices.Index(list, next.member)].learner = false
		return list
	}

	list = list.without(next.member.id)
	if next.member.health == alive && list.vacancies() > 0 {
		returning := next.member
		returning.learner = true
		returning.damaged = false
		list = append(list, returning)
	}
	return list
}

// settle takes steps until there is none.
func settle(t rapid.TB, list memberList) memberList {
	for range 20 {
		next := nextStep(list)
		if next.action == none {
			return list
		}
		if next.member.leader {
			t.Fatalf("%s: the leader removes itself", list)
		}

		after := apply(list, next)
		if after.tolerance() < 0 {
			t.Fatalf("from %s to %s costs the quorum", list, after)
		}
		list = after
	}
	t.Fatalf("%s does not come to rest", list)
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
		if got := settle(t, parseList(from)).String(); got != want {
			t.Errorf("%s comes to rest as %s, want %s", from, got, want)
		}
	}
}

func TestNoStepCostsQuorum(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		voters := rapid.SliceOfN(rapid.SampledFrom([]string{"V", "V", "V*", "v", "v!"}), 0, 4).Draw(t, "voters")
		learners := rapid.SliceOfN(rapid.SampledFrom([]string{"L", "L", "L*", "l", "l!"}), 0, 4).Draw(t, "learners")
		list := parseList("V" + strings.Join(voters, "") + strings.Join(learners, ""))
		if list.tolerance() < 0 {
			return
		}

		settled := settle(t, list)
		if n := settled.voterCount(); n%2 == 0 || n > etcdnode.MaxMembers || settled.vacancies() < 0 {
			t.Fatalf("%s comes to rest as %s", list, settled)
		}
	})
}
