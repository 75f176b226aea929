package constraint

import (
	"os"
	"regexp"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/pb"
)

const (
	debian13 = "6.12.43+deb13-amd64"
	debian12 = "6.1.0-18-amd64"
	ubuntu   = "5.15.0-91-generic"
	rhel     = "4.18.0-513.el8.x86_64"
	fedora   = "6.8.5-301.fc40.x86_64"
	arch     = "6.9.7-arch1-1"
	wsl      = "5.15.153.1-microsoft-standard-WSL2"
	custom   = "6.6.31+"
)

// kernelsThatMeet returns those of the kernels above that meet a constraint.
func kernelsThatMeet(t *testing.T, c *pb.Constraint) (met []string) {
	t.Helper()
	test, err := Compile(c)
	expect.NoError(t, err)
	for _, kernel := range []string{debian13, debian12, ubuntu, rhel, fedora, arch, wsl, custom, "unknown"} {
		if test(Node{Info: &pb.NodeInfo{Attributes: map[string]string{"kernel.version": kernel}}}) {
			met = append(met, kernel)
		}
	}
	return met
}

func TestKernelsCompareByTheirNumbers(t *testing.T) {
	for _, c := range []struct {
		operator, value string
		want            []string
	}{
		{operator: "version", value: ">= 4.18, < 6", want: []string{ubuntu, rhel, wsl}},
		{operator: "version", value: "> 6.9", want: []string{debian13, arch}},
		{operator: "version", value: "5.15.0", want: []string{ubuntu}},
		{operator: "version", value: "~> 5.15.0", want: []string{ubuntu, wsl}},
		{operator: "version", value: "~> 6.8", want: []string{debian13, fedora, arch}},
		{operator: "version", value: ">= 5.15.0-9, < 5.15.0-100", want: []string{ubuntu}},
		{operator: "version", value: "> 5.15.0-91, < 6", want: []string{wsl}},
		{operator: "version", value: ubuntu, want: []string{ubuntu}},
		{operator: "semver", value: ">= 6.1.0, < 6.7.0", want: []string{debian12, custom}},
		{operator: "semver", value: "<= 4.18.0", want: []string{rhel}},
		{operator: ">=", value: "6.9", want: []string{debian13, arch}},
		{operator: "<", value: "5.4", want: []string{rhel}},
		{operator: "=", value: rhel, want: []string{rhel}},
		{operator: "regexp", value: "amd64$", want: []string{debian13, debian12}},
	} {
		constraint := &pb.Constraint{Attribute: kernelVersion, Operator: c.operator, Value: c.value}
		if got := kernelsThatMeet(t, constraint); !slices.Equal(got, c.want) {
			t.Errorf("%s is met by %q, want %q", Describe(constraint), got, c.want)
		}
	}
}

func TestTheManualsKernelConstraintMatchesRealKernels(t *testing.T) {
	page, err := os.ReadFile("../../../docs/job-file.md")
	expect.NoError(t, err)
	example := regexp.MustCompile(`attribute = "(.*kernel.version.*)"\s+operator += "(.*)"\s+value += "(.*)"`).FindStringSubmatch(string(page))
	if example == nil {
		t.Fatal("the manual has no such example")
	}
	got := kernelsThatMeet(t, &pb.Constraint{Attribute: example[1], Operator: example[2], Value: example[3]})
	if want := []string{debian13, debian12, fedora, arch, custom}; !slices.Equal(got, want) {
		t.Errorf("it is met by %q, want %q", got, want)
	}
}
